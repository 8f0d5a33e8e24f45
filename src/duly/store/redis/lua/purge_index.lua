#!lua flags=allow-oom
-- needs: call indexes audit purged
-- Format 1 left its tombstones and the audit entries of its purges in no index by time. This is one
-- step of the scan that adds them, which a store needs only once it has a period for tombstones.
local EVERYTHING, FIELDS_OF_FORMAT_1 = 7, 5
local cursor = call('HGET', META, 'purge_scan') or '0'
if cursor == 'done' then
  return answer(true)
end
local reached, names = unpack(call('SCAN', cursor, 'MATCH', P .. '[at][uo]*', 'COUNT', given[1]))
local whole = groups()
for _, name in ipairs(names) do
  local kind, id = string.match(sub(name, #P + 1), '^(%a+):([%x-]+)$')
  local it = (kind == 'tombstone' or kind == 'audit') and #id == ID_LENGTH and decode(call('GET', name))
  if it and kind == 'audit' and it[1] == 'purge' then
    index_add('purges', id, it[5])
  elseif it and kind == 'tombstone' and #it == FIELDS_OF_FORMAT_1 and bit.band(it[3], EVERYTHING) == EVERYTHING then
    table.insert(whole[it[4]], id)
  end
end
for at, ids in pairs(whole) do
  add_purged(at, ids)
end
write_indexes()
call('HSET', META, 'purge_scan', reached == '0' and 'done' or reached)
return answer(true)
