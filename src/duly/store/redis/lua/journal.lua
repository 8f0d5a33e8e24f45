#!lua flags=no-writes
-- needs: call
-- Reads a page of one journal, after the operation's head.
local id, skipped, limit = unpack(given)
local pieces = { call('GET', P .. 'op:' .. id) or NOTHING }
local records = call('LRANGE', P .. 'journal:' .. id, skipped, skipped + limit - 1)
pieces[2] = list_header(#records)
for i = 1, #records do
  pieces[i + 2] = '\150' .. records[i]
end
return answer_packed(2, pieces)
