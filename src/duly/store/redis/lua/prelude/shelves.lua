-- A shelf is a sorted set that is split into buckets, with an index of the buckets' labels. It is
-- ordered by time, a minute to a bucket, or by ID, the first 9 digits (4 seconds) to a bucket.
-- No bucket in an index is empty. Changes are gathered, and then written with a command per bucket.
local ID_LABEL = 10 -- with the hyphen
local labels, arriving, leaving = {}, {}, {}

local function minute_of(at)
  local minute = floor(at / 60000000)
  local label = labels[minute]
  if not label then
    label = format('%010x', max(minute, 0))
    labels[minute] = label
  end
  return label
end

local function index_key(shelf)
  return P .. 'index:' .. shelf
end

local function bucket_key(shelf, label)
  return P .. 'bucket:' .. label .. ':' .. shelf
end

local function gathered(changes, shelf, member, at)
  local buckets = changes[shelf]
  if not buckets then
    buckets = {}
    changes[shelf] = buckets
  end
  local label = at and minute_of(at) or sub(member, 1, ID_LABEL)
  local arguments = buckets[label]
  if not arguments then
    arguments = {}
    buckets[label] = arguments
  end
  return arguments
end

-- `at` is nil on a shelf that is ordered by ID.
local function shelve(shelf, member, at)
  local arguments = gathered(arriving, shelf, member, at)
  local count = #arguments
  arguments[count + 1], arguments[count + 2] = at or '0', member
end

local function unshelve(shelf, member, at)
  local arguments = gathered(leaving, shelf, member, at)
  arguments[#arguments + 1] = member
end

-- Removals go first, so a member that leaves and arrives stays.
local function write_shelves()
  for shelf, buckets in pairs(leaving) do
    for label, members in pairs(buckets) do
      local key = bucket_key(shelf, label)
      call_many('ZREM', key, members)
      if call('EXISTS', key) == 0 then
        call('ZREM', index_key(shelf), label)
      end
    end
  end
  for shelf, buckets in pairs(arriving) do
    for label, arguments in pairs(buckets) do
      call_many('ZADD', bucket_key(shelf, label), arguments)
      call('ZADD', index_key(shelf), '0', label)
    end
  end
end

local function labels_between(shelf, after, latest, limit)
  local from = after and '[' .. minute_of(after) or '-'
  return call('ZRANGEBYLEX', index_key(shelf), from, '[' .. minute_of(latest), 'LIMIT', 0, limit)
end

-- The first `limit` members with a time past `after` (if any), up to `latest`. With `timed`, each
-- is followed by its time as text.
local function earliest(shelf, after, latest, limit, timed)
  local found, width = {}, timed and 2 or 1
  local from = after and '(' .. digits(after) or '-inf'
  for _, label in ipairs(labels_between(shelf, after, latest, limit + 1)) do
    local room = limit - #found / width
    if room <= 0 then
      break
    end
    local range = { bucket_key(shelf, label), from, latest, 'LIMIT', 0, room, timed and 'WITHSCORES' or nil }
    local some, count = call('ZRANGEBYSCORE', unpack(range)), #found
    if count == 0 then
      found = some
    else
      for i = 1, #some do
        found[count + i] = some[i]
      end
    end
  end
  return found
end
