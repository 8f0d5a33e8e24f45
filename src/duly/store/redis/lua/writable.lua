#!lua
-- needs: call
-- Does nothing, but a Redis that takes no writes refuses to start it.
return answer(true)
