-- A claim's pass along a line of fair lanes. What it takes leaves its lane only when the script ends,
-- so these count it meanwhile.
local gone, holders = {}, {}

local DIGITS, NO_CONTROL = memo(digits), {} -- Redis is slow to turn a number into an argument

local function holders_of(lane)
  -- A lease that ran out an hour ago belongs to an operation that Redis has lost.
  holders[lane] = holders[lane] or call('ZCOUNT', HOLDERS .. lane, DIGITS[now - 3600e6], '+inf')
  return holders[lane]
end

-- By lane, the due time of an operation that the worker cannot decrypt. Such a lane makes one offer in a script.
local unreadable_at, may_pass = {}, MOST_PASSED
local AT_ONCE = 100

-- Goes on with a lane's offer, behind an operation that the worker cannot decrypt.
local function offer_past(lane, name, allowed)
  local key = lane.key
  unreadable_at[key], reached[key] = tonumber(lane.firsts[2 * lane.offered + 2]), passed[key] or 0
  local from, due = max((gone[key] or 0) + lane.offered, reached[key]), call('ZCOUNT', key, '-inf', now)
  while from < due do
    if may_pass <= 0 then
      further = reached
      return
    end
    for _, id in ipairs(call('ZRANGE', key, from, min(from + AT_ONCE, due) - 1)) do
      if readable(id, name) then
        lane.firsts[2 * lane.offered + 1], lane.offered = id, lane.offered + 1
      else
        reached[key], may_pass = reached[key] + 1, may_pass - 1
      end
      if lane.offered == allowed then
        return
      end
    end
    from = from + AT_ONCE
  end
end

-- Lists the first few operations of the first lanes in turn, and the lane that each is from.
local function offer(served, rank, wanted)
  local names = call('ZRANGEBYSCORE', LINE[rank][served[Served.type]], '-inf', now, 'LIMIT', 0, wanted)
  local lanes, controls, ids, owners = {}, get_many('control:', names), {}, {}
  local quota, longest = math.ceil(wanted / max(#names, 1)), 0
  for i, name in ipairs(names) do
    local control = controls[i] and decode(controls[i]) or NO_CONTROL
    local running = control[Control.running] or served[Served.key_running]
    local burst = control[Control.burst] or served[Served.key_burst]
    local lane = {
      name = name, place = i, key = FAIR[rank][name], taken = 0, started = 0, offered = 0, firsts = false,
      spacing = control[Control.spacing] or served[Served.key_spacing],
      opens_at = max(control[Control.closed_until] or 0, burst and tonumber(call('HGET', PACES, name)) or 0),
      free = running and running - holders_of(name),
    }
    local closed = lane.opens_at > now or unreadable_at[lane.key]
    local allowed = closed and 0 or max(min(quota, burst or quota, lane.free or quota), 0)
    local from = gone[lane.key] or 0
    lane.firsts = call('ZRANGE', lane.key, DIGITS[from], DIGITS[from + allowed], 'WITHSCORES')
    while lane.offered < allowed and (tonumber(lane.firsts[2 * lane.offered + 2]) or NEVER) <= now do
      if not readable(lane.firsts[2 * lane.offered + 1], served[Served.type]) then
        offer_past(lane, served[Served.type], allowed)
        break
      end
      lane.offered = lane.offered + 1
    end
    lanes[i], longest = lane, max(longest, lane.offered)
  end
  for turn = 1, longest do
    for _, lane in ipairs(lanes) do
      if turn <= lane.offered and #ids < wanted then
        ids[#ids + 1], owners[#ids + 1] = lane.firsts[2 * turn - 1], lane
      end
    end
  end
  return ids, owners, lanes
end

-- A lane that was passed over stays, one that is empty goes, and the others go to the back, or to when
-- they next have something. At the back, the turns go on from the lane after `last`, which was served last.
local function move_lanes(line, lanes, last)
  local moved, dropped, paces, forgotten = {}, {}, {}, {}
  for _, lane in ipairs(lanes) do
    local due, next_due = nil, unreadable_at[lane.key] or tonumber(lane.firsts[2 * lane.taken + 2])
    gone[lane.key] = (gone[lane.key] or 0) + lane.taken
    holders[lane.name] = holders[lane.name] and holders[lane.name] + lane.started
    if lane.spacing > 0 and lane.started > 0 then
      lane.opens_at = now + lane.started * lane.spacing
      paces[#paces + 1], paces[#paces + 2] = lane.name, digits(lane.opens_at)
    end
    if next_due then
      local back = now - ((last and last.place or #lanes) - lane.place) % #lanes
      due = max(back, next_due, lane.opens_at, lane.free and lane.started >= lane.free and now + RECHECK or 0)
    elseif lane.spacing > 0 and lane.opens_at > now and lane.opens_at < NEVER then
      due = lane.opens_at -- it stays until its pace can be forgotten
    end
    if not due then
      dropped[#dropped + 1] = lane.name
      forgotten[#forgotten + 1] = lane.spacing > 0 and lane.opens_at <= now and lane.name or nil
    elseif lane.taken > 0 or lane.offered == 0 and not further then -- or else the next script goes on with it
      moved[#moved + 1], moved[#moved + 2] = due, lane.name
    end
  end
  call_many('ZADD', line, moved)
  call_many('ZREM', line, dropped)
  call_many('HSET', PACES, paces)
  call_many('HDEL', PACES, forgotten)
end
