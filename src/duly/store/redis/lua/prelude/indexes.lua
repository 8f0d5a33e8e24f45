-- An index is a sorted set that is split into buckets, with a set of the buckets' labels. It is
-- ordered by time, a minute to a bucket, or by ID, the first 9 digits (4 seconds) to a bucket.
-- No bucket that has a label is empty. Changes are gathered, and then written with a command per bucket.
local ID_LABEL = 10 -- with the hyphen

local function minute_of(at)
  return format('%010x', max(floor(at / 60000000), 0))
end

local MINUTE = memo(minute_of)

local arriving, leaving = memo(groups), memo(groups)

local function labels_key(index)
  return P .. 'index:' .. index
end

local function bucket_key(index, label)
  return P .. 'bucket:' .. label .. ':' .. index
end

-- `at` is nil in an index that is ordered by ID.
local function index_add(index, member, at)
  local arguments = arriving[index][at and MINUTE[at] or sub(member, 1, ID_LABEL)]
  local count = #arguments
  arguments[count + 1], arguments[count + 2] = at or '0', member
end

local function index_remove(index, member, at)
  local arguments = leaving[index][at and MINUTE[at] or sub(member, 1, ID_LABEL)]
  arguments[#arguments + 1] = member
end

-- Removals go first, so a member that leaves and arrives stays.
local function write_indexes()
  for index, changes in pairs(leaving) do
    for label, members in pairs(changes) do
      local key = bucket_key(index, label)
      call_many('ZREM', key, members)
      if call('EXISTS', key) == 0 then
        call('ZREM', labels_key(index), label)
      end
    end
  end
  for index, changes in pairs(arriving) do
    for label, arguments in pairs(changes) do
      call_many('ZADD', bucket_key(index, label), arguments)
      call('ZADD', labels_key(index), '0', label)
    end
  end
end

local function labels_between(index, after, latest, limit)
  local from = after and '[' .. MINUTE[after] or '-'
  return call('ZRANGEBYLEX', labels_key(index), from, '[' .. MINUTE[latest], 'LIMIT', 0, limit)
end

-- The first `limit` members with a time past `after` (if any), up to `latest`. With `timed`, each
-- is followed by its time as text. With `skip`, so many are left out first.
local function earliest(index, after, latest, limit, timed, skip)
  local found, width = {}, timed and 2 or 1
  skip = skip or 0
  local from = after and '(' .. digits(after) or '-inf'
  for _, label in ipairs(labels_between(index, after, latest, skip + limit + 1)) do
    local room = limit - #found / width
    if room <= 0 then
      break
    end
    local range = { bucket_key(index, label), from, latest, 'LIMIT', skip, room, timed and 'WITHSCORES' or nil }
    local some, count = call('ZRANGEBYSCORE', unpack(range)), #found
    if skip > 0 then
      skip = some[1] and 0 or skip - call('ZCOUNT', range[1], from, latest)
    end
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
