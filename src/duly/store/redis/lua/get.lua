#!lua flags=no-writes
-- needs: call
-- Gets the key of one kind for each name, after the time.
local found = get_many(given[2], given[1])
local pieces = { pack(now) }
for i = 1, #found do
  pieces[i + 1] = found[i] or NOTHING
end
return answer_packed(#pieces, pieces)
