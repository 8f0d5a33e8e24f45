#!lua flags=no-writes
-- needs: call shelves
-- Counts what is due on each shelf by `latest`, in its first `limit` buckets. Answers for each with
-- the count, the wait of the earliest, and whether there may be more.
local shelves, latest, limit = unpack(given, 1, 3)
local found = {}
for i, shelf in ipairs(shelves) do
  local total, labels = 0, labels_between(shelf, nil, latest, limit)
  for _, label in ipairs(labels) do
    total = total + call('ZCOUNT', bucket_key(shelf, label), '-inf', latest)
  end
  local first = earliest(shelf, nil, latest, 1, true)[2]
  found[i] = { total, first and latest - tonumber(first) or 0, #labels == limit }
end
return answer(found)
