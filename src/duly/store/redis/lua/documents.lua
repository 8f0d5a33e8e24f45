#!lua flags=no-writes
-- needs: call
-- Reads one document, or a page of those of a kind. Answers with the cursor, and the documents.
local key, name, cursor, limit = P .. 'documents:' .. given[1], given[2], '0', given[4]
local fields
if name then
  local packed = call('HGET', key, name)
  fields = packed and { name, packed } or {}
else
  cursor, fields = unpack(call('HSCAN', key, given[3], 'COUNT', limit))
end
local found = {}
for i = 1, #fields, 2 do
  found[#found + 1] = { fields[i], unpack(decode(fields[i + 1])) }
end
return answer({ cursor, found })
