#!lua flags=no-writes
-- needs: call indexes eras
-- Looks at up to `limit` places of the feed, after the first `skipped` at position `from`. Answers
-- with whether that place was lost, the eras, the last place looked at (or nil at the end), and the
-- unpurged records.
local from, skipped, lost = surviving(unpack(given, 1, 3))
local limit = given[4]
local highest, looked, found, pieces = tonumber(meta[4]), 0, 0, {}

local function read(position, offset, id, sequence)
  local packed = call('LINDEX', P .. 'journal:' .. id, sequence - 1)
  -- An ID may have been admitted again since its purge.
  if packed and select(6, decode(packed)) == position then
    found = found + 1
    local head = call('GET', P .. 'op:' .. id) or NOTHING
    pieces[found] = '\150' .. pack(position, offset, id, sequence) .. head .. '\150' .. packed
  end
end

local function look()
  for _, name in ipairs(earliest('feed', from - 1, highest, limit + 1)) do
    local position, packed = tonumber(name), call('HGET', P .. 'feed:' .. name, 'places')
    local places = packed and decode(packed) or {}
    for offset = position == from and skipped + 1 or 1, #places / 2 do
      read(position, offset, places[2 * offset - 1], places[2 * offset])
      looked = looked + 1
      if looked == limit then
        return { position, offset }
      end
    end
  end
end

local last = look()
return answer_packed(4, { pack(lost, eras, last), list_header(found), concat(pieces) })
