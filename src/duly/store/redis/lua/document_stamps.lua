#!lua flags=no-writes
-- needs: call
-- Reads a page of the names and stamps of a kind of document. Answers with the cursor, and those.
return answer(call('HSCAN', P .. 'stamps:' .. given[1], given[2], 'COUNT', given[3]))
