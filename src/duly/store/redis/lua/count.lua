#!lua flags=no-writes
-- needs: call shelves
-- Counts a shelf's members up to a time or else to now, in `limit` buckets from the time `from`.
-- Answers with the count, and the time to go on from if there may be more.
local shelf, from, latest, limit = given[1], given[2], given[3] or now, given[4]
local total, found = 0, labels_between(shelf, from, latest, limit)
for _, label in ipairs(found) do
  total = total + call('ZCOUNT', bucket_key(shelf, label), '-inf', latest)
end
return answer({ total, #found == limit and (tonumber(found[limit], 16) + 1) * 60000000 })
