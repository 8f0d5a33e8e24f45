-- The sorted set `fair:RANK:LANE` has what waits in a fair lane, and `holders:LANE` what runs, by the
-- end of its lease. `line:RANK:TYPE` has a type's lanes, by when each is next to be looked at.
local function by_rank(kind)
  return memo(function(rank)
    return memo(function(name)
      return P .. kind .. rank .. ':' .. name
    end)
  end)
end

local FAIR, LINE, HOLDERS = by_rank('fair:'), by_rank('line:'), P .. 'holders:'
local FAIR_COUNT = { [0] = 'f0', 'f1', 'f2', 'f3', 'f4' }
local joining, quitting, lining_up, places_freed = groups(), groups(), groups(), groups()

local function index_in_lane(id, head, step)
  local lane, name, rank, due = head[Head.fair_lane], head[Head.type], head[Head.rank], head[Head.due]
  local running = head[Head.state] == 'running'
  local key = running and HOLDERS .. lane or FAIR[rank][lane]
  local arguments = step > 0 and joining[key] or quitting[key]
  if step > 0 then
    arguments[#arguments + 1] = due
  end
  arguments[#arguments + 1] = id
  if running then
    places_freed[name][lane] = (places_freed[name][lane] or 0) - step
  elseif step > 0 then
    local line = lining_up[LINE[rank][name]]
    line[lane] = min(line[lane] or NEVER, max(due, now))
  end
end

local function bring_forward(line, only_if_there, arguments)
  for first = 1, #arguments, MOST_ARGUMENTS do
    local last = min(first + MOST_ARGUMENTS - 1, #arguments)
    if only_if_there then
      call('ZADD', line, 'XX', 'LT', unpack(arguments, first, last))
    else
      call('ZADD', line, 'LT', unpack(arguments, first, last))
    end
  end
end

-- Has the next claim look at lanes that were held back. `arguments` are the time and a lane in turn.
local function recheck(name, arguments)
  for rank = 0, #arguments > 0 and 4 or -1 do
    if call('EXISTS', LINE[rank][name]) == 1 then
      bring_forward(LINE[rank][name], true, arguments)
    end
  end
end

local function write_lanes()
  for key, ids in pairs(quitting) do
    call_many('ZREM', key, ids)
  end
  for key, arguments in pairs(joining) do
    call_many('ZADD', key, arguments)
  end
  for line, lanes in pairs(lining_up) do
    local arguments = {}
    for lane, due in pairs(lanes) do
      arguments[#arguments + 1], arguments[#arguments + 2] = due, lane
    end
    bring_forward(line, false, arguments)
  end
  for name, lanes in pairs(places_freed) do
    local arguments = {}
    for lane, freed in pairs(lanes) do
      if freed > 0 then
        arguments[#arguments + 1], arguments[#arguments + 2] = now, lane
      end
    end
    recheck(name, arguments)
  end
end
