#!lua flags=allow-oom
-- needs: call indexes audit purged
-- Deletes tombstones, each given with the time of its purge, and answers 1 for each that was there.
local gone, deleted = groups(), {}
for i, it in ipairs(given[1]) do
  gone[it[2]][it[1]], deleted[i] = true, call('DEL', P .. 'tombstone:' .. it[1])
end
for at, ids in pairs(gone) do
  local left = {}
  for _, id in ipairs(purged_at(at)) do
    if not ids[id] then
      left[#left + 1] = id
    end
  end
  call('DEL', purged_key(at))
  index_remove('purged', digits(at), at)
  add_purged(at, left)
end
write_indexes()
return answer(deleted)
