#!lua
-- needs: call shelves heads journal keys admission
-- Applies the settlements whose fence stands, and recognises repeats among the others. Each has the
-- fields of the port's `Settlement`. An outcome and its view are `outcome:ID`.
local WAITING = { accepted = true, retry_scheduled = true, running = true }
local settlements, outcomes, follow_ups = given[1], {}, {}

local function leave_lane(lane, id)
  call('ZREM', P .. 'lane:' .. lane, id)
  local first = call('ZRANGE', P .. 'lane:' .. lane, 0, 0)[1]
  if first and head_of(first)[PARKED] then
    edit(first)[PARKED] = false
  end
end

local function release(id, head, kept_answer)
  if head[LANE] ~= '' then
    leave_lane(head[LANE], id)
  end
  if head[REFERENCE] ~= '' then
    call('DEL', P .. 'reference:' .. head[REFERENCE])
    head[REFERENCE] = ''
  end
  if own_key(id, head) then
    local key = edit_key(head[KEY])
    key[EXPIRES], key[ANSWER] = key[TTL] and now + key[TTL], kept_answer or false
  end
end

local function apply(settlement)
  local id, fence, _, attempt, state, event, outcome, view, data, failure, cause, cause_data = unpack(settlement, 1, 12)
  local head, due = edit(id), nil
  head[STATE], head[FENCE], head[ERROR] = state, fence + 1, failure or ''
  if WAITING[state] then
    due = due_at(settlement[13], settlement[14])
    head[DUE], head[RANK], head[FAILURES], head[LOSSES] = due, settlement[15], settlement[16], settlement[17]
  else
    head[ENDED], head[PURGED] = now, state == 'dead_lettered' and 8 or 0
    if outcome or view then
      local n = #outcomes
      outcomes[n + 1], outcomes[n + 2] = P .. 'outcome:' .. id, pack(outcome, view)
      head[OUTCOME_SIZE] = #(view or outcome)
    end
    release(id, head, settlement[18])
  end
  if cause then
    record(id, head, cause, attempt, nil, cause_data)
  end
  record(id, head, event, attempt, due, data)
  follow_ups[#follow_ups + 1] = settlement[19]
end

local function has_record(id, index, event, attempt, data)
  local packed = call('LINDEX', JOURNAL .. id, index)
  if not packed then
    return false
  end
  local found_event, _, found_attempt, _, found_data = decode(packed)
  return found_event == event and found_attempt == attempt and found_data == data
end

local function is_repeat(settlement)
  local id, _, sequence, attempt, _, event, _, _, data, _, cause, cause_data = unpack(settlement, 1, 12)
  if cause and not has_record(id, sequence, cause, attempt, cause_data) then
    return false
  end
  return has_record(id, cause and sequence + 1 or sequence, event, attempt, data)
end

local ids, applied = {}, {}
for i = 1, #settlements do
  ids[i] = settlements[i][1]
end
load_heads(ids)
for i = 1, #settlements do
  local settlement, head = settlements[i], heads[ids[i]]
  -- The sequence follows from the fence, unless Redis has lost writes and given a fence out twice.
  if head and head[ENDED] == 0 and head[FENCE] == settlement[2] and head[SEQUENCE] == settlement[3] then
    apply(settlement)
    applied[i] = true
  else
    applied[i] = is_repeat(settlement)
  end
end
admit(follow_ups)
call_many('MSET', nil, outcomes)
write_heads()
write_keys()
write_feed()
write_shelves()
return answer(applied)
