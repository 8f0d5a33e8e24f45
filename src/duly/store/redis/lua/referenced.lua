#!lua flags=no-writes
-- needs: call
-- Finds the unfinished operation that has a reference.
return answer(call('GET', P .. 'reference:' .. given[1]) or nil)
