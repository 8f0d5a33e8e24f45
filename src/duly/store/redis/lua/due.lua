#!lua flags=no-writes
-- needs: call shelves counting
-- Counts what is due on each shelf by `latest`, in its first `limit` buckets. Answers for each with
-- the count, the wait of the earliest, and whether there may be more.
local shelves, latest, limit = unpack(given, 1, 3)
local found = {}
for i, shelf in ipairs(shelves) do
  local total, last = count_shelf(shelf, nil, latest, limit)
  local first = earliest(shelf, nil, latest, 1, true)[2]
  found[i] = { total, first and latest - tonumber(first) or 0, last ~= false }
end
return answer(found)
