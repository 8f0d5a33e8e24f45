#!lua flags=allow-oom
-- needs: call indexes heads journal inbox damage gates readable passing
-- Takes lapsed leases, and then waiting operations from the highest rank and the longest wait.
-- Answers with whether it may have left some that it could take, whether mend.lua has work, how many
-- are lost, for how long something is held back (or -1), how late each is, the bytes that are left, whether
-- those cut it short, a key that the worker lacks (if any), where to go on past its work (if needed),
-- and the claims' IDs, their heads, and their values and views in turn.
local served, wanted, lease, data, last_try, bytes_left = unpack(given, 1, 6)
local cuts = 0
use_keys(given[7], given[8], given[9])
if encrypted and not has_key then
  served, lack = {}, { '', '' }
end
local LAST_TRY = 4
local taken, late, lost, bytes, headless, lines = {}, {}, 0, 0, {}, {}

local function sooner(a, b)
  if a.rank ~= b.rank then
    return a.rank > b.rank
  end
  if a.due ~= b.due then
    return a.due < b.due
  end
  if a.turn ~= b.turn then
    return (a.turn or 0) < (b.turn or 0)
  end
  return a.name < b.name
end

-- Adds a type's lines of lanes that have something due. Each is as old as its first lane's first.
local function survey_lines(each, ready, oldest)
  local name = each[Served.type]
  for rank = 0, LAST_TRY do
    local line = LINE[rank][name]
    local first = call('ZRANGE', line, 0, 0, 'WITHSCORES')
    lines[#lines + 1] = first[1] and line or nil
    if first[1] and tonumber(first[2]) <= now then
      local due = call('ZRANGE', FAIR[rank][first[1]], 0, 0, 'WITHSCORES')[2] or first[2]
      oldest[rank] = min(oldest[rank] or NEVER, tonumber(due))
      ready[#ready + 1] = { rank = rank, turn = tonumber(first[2]), name = name, line = line, served = each }
    end
  end
end

-- Returns the lapsed leases, and the indexes and lines in which something is due.
local function survey()
  local lapsed, ready, oldest = {}, {}, {}
  for _, each in ipairs(served) do
    local name = each[Served.type]
    local usage = call('HMGET', P .. 'type:' .. name, '0', '1', '2', '3', '4', 'running', 'f0', 'f1', 'f2', 'f3', 'f4')
    if usage[6] and usage[6] ~= '0' then
      local found = earliest_readable(LEASE_INDEX[name], name, wanted, true)
      for i = 1, #found, 2 do
        lapsed[#lapsed + 1] = { rank = 0, due = tonumber(found[i + 1]), name = found[i], type = name }
      end
    end
    for rank = 0, LAST_TRY do
      if usage[rank + 1] and usage[rank + 1] ~= '0' then
        local index = WAITING_INDEX[rank][name]
        local due = earliest(index, nil, now, 1, true)[2]
        if due then
          ready[#ready + 1] = { rank = rank, due = tonumber(due), name = name, index = index, served = each }
        end
      end
    end
    if usage[7] or usage[8] or usage[9] or usage[10] or usage[11] then
      survey_lines(each, ready, oldest)
    end
  end
  for _, each in ipairs(ready) do
    each.due = each.due or oldest[each.rank]
  end
  table.sort(lapsed, sooner)
  table.sort(ready, sooner)
  return lapsed, ready
end

-- Returns how many it started, and their cost. `ids` are the first that wait in `source`, or else lapsed leases.
local function take(ids, source, owners)
  local started, cost = 0, 0
  load_heads(ids)
  for i = 1, #ids do
    if bytes > MOST_BYTES then
      break
    end
    local id, lane = ids[i], owners and owners[i]
    if heads[id] and heads[id][Head.bytes] > LARGE then
      if bytes_left <= 0 then
        cuts = cuts + 1
        break
      end
      bytes_left = bytes_left - heads[id][Head.bytes]
    end
    if lane then
      lane.taken = lane.taken + 1
    end
    if heads[id] then
      local head = edit(id)
      local starts = source and (not head[Head.expires] or expiry_of(head) > now)
      if starts then
        if lane then
          lane.started = lane.started + 1
        end
        started, cost = started + 1, cost + (head[Head.cost] or 0)
        local resumes = head[Head.state] == 'waiting'
        head[Head.state], head[Head.attempt] = 'running', head[Head.attempt] + (resumes and 0 or 1)
        record(id, head, resumes and 'operation.resumed' or 'attempt.started', head[Head.attempt], head[Head.due], data)
      end
      late[#taken + 1] = starts and now - head[Head.due] or 0
      head[Head.fence], head[Head.due] = head[Head.fence] + 1, now + lease
      taken[#taken + 1], bytes = id, bytes + head[Head.bytes]
    else
      headless[#headless + 1] = { id = id, source = source, place = i, among = #ids, lane = lane }
    end
  end
  return started, cost
end

local lapsed, ready = survey()
local seized = {}
for i = 1, min(#lapsed, wanted) do
  seized[i] = lapsed[i].name
end
take(seized)
lost = #taken

-- Takes what the gates allow from an index or a line, and says whether another pass may help.
local function pass(source)
  local room = wanted - #taken
  if source.rank == LAST_TRY then
    room = min(room, last_try and #taken == lost and 1 or 0)
  end
  if room <= 0 or bytes > MOST_BYTES then
    return false
  end
  local gates, ids, owners, lanes = gates_of(source.served)
  room = room_in(gates, room)
  if room <= 0 then
    return false
  elseif source.line then
    ids, owners, lanes = offer(source.served, source.rank, room)
  else
    ids = earliest_readable(source.index, source.name, room)
  end
  local offered, paid, cuts_before = #ids, afford(gates, ids), cuts
  for i = offered, paid + 1, -1 do
    ids[i] = nil
  end
  charge(gates, take(ids, source, owners))
  if lanes then
    move_lanes(source.line, lanes, owners[paid])
  end
  return lanes and paid == offered and cuts == cuts_before and (paid > 0 or #lanes == room)
end

for _, source in ipairs(ready) do
  for n = 1, PASSES do
    if not pass(source) then
      break
    elseif n == PASSES then
      hold(now + RECHECK / 1000) -- the lanes further on have not been looked at
    end
  end
end

-- After all that is taken, which has to come first in what `write_heads` returns.
for _, each in ipairs(headless) do
  local source = each.source
  if each.lane then
    bury(each.id, source.name, 'accepted', source.rank, now, each.lane.name)
  elseif source then
    source.timed = source.timed or earliest_readable(source.index, source.name, each.among, true)
    bury(each.id, source.name, 'accepted', source.rank, tonumber(source.timed[2 * each.place]))
  else
    bury(each.id, lapsed[each.place].type, 'running', 0, lapsed[each.place].due)
  end
  call('SET', P .. 'mending', '0')
end

local written, values = write_heads(), get_many('value:', taken)
write_feed()
write_indexes()
for _, line in ipairs(lines) do
  local first = call('ZRANGE', line, 0, 0, 'WITHSCORES')[2]
  hold(first and tonumber(first) > now and tonumber(first) or NEVER)
end
local count = #taken
local pieces = { '', list_header(count) }
for i = 1, count do
  pieces[2 + i] = written[2 * i]
end
pieces[3 + count] = list_header(2 * count)
for i = 1, count do
  if not values[i] then
    note_damage('value', taken[i])
    values[i] = NOTHING .. NOTHING
  end
  pieces[3 + count + i] = values[i]
end
local damaged = call('EXISTS', P .. 'damage', P .. 'mending') > 0
pieces[1] = pack(bytes > MOST_BYTES or #headless > 0, damaged, lost, held_until < NEVER and held_until - now or -1, late,
  bytes_left, cuts > 0, lack or nil, further, taken)
return answer_packed(12, pieces)
