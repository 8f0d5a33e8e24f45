-- Opens every script. KEYS[1] is the store's meta key, ARGV[1] the stamp of the store that the caller
-- opened, and ARGV[2] the script's arguments as MessagePack. Loading puts the format's number in its place.
--
-- Lua's `..` keeps 14 digits of a number, and a time has 16: give it to `redis.call` or `digits`.
local call, pack, decode, concat = redis.call, cmsgpack.pack, cmsgpack.unpack, table.concat
local floor, min, max, format, sub = math.floor, math.min, math.max, string.format, string.sub

local META = KEYS[1]
local P = sub(META, 1, -5)
local meta = call('HMGET', META, 'version', 'hash_key', 'clock_offset', 'position', 'commits', 'oldest', 'encrypted')
if not meta[6] or sub(meta[2], 1, 8) ~= ARGV[1] or meta[1] + 0 < FORMAT or meta[6] + 0 > FORMAT then
  return redis.error_reply('OTHERSTORE this is not the store that was opened, or not its format')
end
local time = call('TIME')
local now = time[1] * 1000000 + time[2] + meta[3]
local commits = tonumber(meta[5])
local encrypted = meta[7]
local given = decode(ARGV[2])

local NOTHING = '\192'
local MOST_BYTES = 8 * 1024 * 1024 -- of values in one answer, past which a script stops early
local MOST_ARGUMENTS = 4000 -- Lua's stack holds 8,000

-- A table that makes each entry when it is first read. A batch has few distinct types, times and
-- events, and a look-up costs less than a call or a new string.
local function memo(make)
  return setmetatable({}, {
    __index = function(made, key)
      local entry = make(key)
      made[key] = entry
      return entry
    end,
  })
end

-- A table whose entries begin as empty tables. These share a metatable, so one costs a fifth of a memo.
local GROUPS = {
  __index = function(made, key)
    local group = {}
    made[key] = group
    return group
  end,
}

local function groups()
  return setmetatable({}, GROUPS)
end

local function digits(number)
  return format('%d', number)
end

local function answer(value)
  return { commits, pack(value) }
end

local function list_header(count)
  return struct.pack('>BI4', 221, count)
end

-- Answers with a list of `count` items, from texts that are MessagePack already. The caller joins
-- them, since Lua would hash each byte of the whole.
local function answer_packed(count, pieces)
  return { commits, list_header(count), pieces }
end

-- As `given[1]`, where that is the only argument and a list of tuples with 16 to 255 fields. Read field
-- by field, a tuple's table is made at its size and not grown five times.
local function given_tuples()
  local packed, tuples = ARGV[2], {}
  local function keep(offset, ...)
    tuples[#tuples + 1] = { ... }
    return offset
  end
  -- The header of a list has one byte, or from 16 items on three, of which the last is its length.
  local offset = string.byte(packed, 2) == 220 and 4 or 2
  while offset > 0 and offset < #packed do
    offset = keep(cmsgpack.unpack_limit(packed, string.byte(packed, offset + 3), offset + 3))
  end
  return tuples
end

-- Runs a command that takes any number of arguments, after `key` if there is one.
local function call_many(command, key, arguments)
  for first = 1, #arguments, MOST_ARGUMENTS do
    local last = min(first + MOST_ARGUMENTS - 1, #arguments)
    if key then
      call(command, key, unpack(arguments, first, last))
    else
      call(command, unpack(arguments, first, last))
    end
  end
end

-- Gets the key of one kind for each name. A missing one is `false`.
local function get_many(kind, names)
  local start, keys, found = P .. kind, {}, {}
  for i = 1, #names do
    keys[i] = start .. names[i]
  end
  for first = 1, #keys, MOST_ARGUMENTS do
    local some = call('MGET', unpack(keys, first, min(first + MOST_ARGUMENTS - 1, #keys)))
    if #some == #keys then
      return some
    end
    for i = 1, #some do
      found[first + i - 1] = some[i]
    end
  end
  return found
end
