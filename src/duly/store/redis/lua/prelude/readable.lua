-- Passes over what a worker cannot decrypt. `key_ids` and `skipped` are those of its `Capacity`.
local MOST_PASSED = 5000 -- in one index, and in all fair lanes together, since a script holds up the whole server
local has_key, is_skipped, lack = nil, {}, false
-- By index, how many the earlier scripts of this claim have passed over, and where the next must go on.
-- `further` is set, to `reached`, only if there must be a next.
local passed, reached, further = {}, {}, nil

local function use_keys(key_ids, skipped, passed_before)
  passed = passed_before
  has_key = key_ids and {}
  for _, key_id in ipairs(key_ids or {}) do
    has_key[key_id] = true
  end
  for _, id in ipairs(skipped) do
    is_skipped[id] = true
  end
end

local function readable(id, name)
  if not has_key then
    return true
  end
  -- Before a value stand its type, and one, two or four bytes of length.
  local start = call('GETRANGE', P .. 'value:' .. id, 0, 18)
  local from = ({ [217] = 3, [218] = 4, [219] = 6 })[string.byte(start) or 0]
  local key_id = from and string.match(start, '^enc1:(........)', from)
  if key_id and not has_key[key_id] then
    lack = { key_id, name }
    return false
  end
  return not is_skipped[id]
end

-- As `earliest`, of what is due and readable.
local function earliest_readable(index, name, count, timed)
  local width, asked, seen, kept = timed and 2 or 1, count, 0, {}
  while true do
    local found = earliest(index, nil, now, asked, timed, passed[index])
    if not has_key then
      return found
    end
    for i = seen + 1, #found, width do
      if #kept < count * width and readable(found[i], name) then
        kept[#kept + 1] = found[i]
        kept[#kept + 1] = timed and found[i + 1] or nil
      end
    end
    if #kept == count * width or #found < asked * width then
      return kept
    elseif asked >= count + MOST_PASSED then
      further = reached
      reached[index] = (passed[index] or 0) + asked - #kept / width
      return kept
    end
    seen, asked = #found, min(4 * asked, count + MOST_PASSED)
  end
end
