#!lua flags=allow-oom
-- needs: call clear_text indexes heads journal keys admission inbox damage
-- Applies the settlements whose fence stands, and recognises repeats among the others.
-- An outcome and its view are `outcome:ID`.
local UNFINISHED = { accepted = true, retry_scheduled = true, running = true, waiting = true }
local settlements, outcomes, admissions = given_tuples(), {}, {}
local ends = groups() -- for each workflow that may go on, the arguments that add its new entries

for _, s in ipairs(encrypted and settlements or {}) do
  check_text(s[Settlement.outcome])
  check_text(s[Settlement.answer])
  check_rows(s[Settlement.admissions], Admission.value)
  if string.find(s[Settlement.cause_data] or '', '"reply":', 1, true) then
    refuse()
  end
end

local function park(id, head, s)
  head[Head.expires], head[Head.ends], head[Head.listens] = 0, s[Settlement.ends], s[Settlement.listens] or ''
  head[Head.cost] = 0
  local read = s[Settlement.read]
  for i = 1, #read do
    read[i] = entry(unpack(read[i]))
  end
  call_many('ZREM', INBOX .. id, read)
  ends[id] = ends[id]
end

local function leave_lane(id, head)
  local key = P .. 'lane:' .. head[Head.lane]
  if call('ZREM', key, id) == 0 then
    note_damage('lane', id)
  elseif not head[Head.parked] then
    promote(key)
  end
end

local function release(id, head, kept_answer)
  if head[Head.lane] ~= '' then
    leave_lane(id, head)
  end
  if head[Head.reference] ~= '' then
    call('DEL', P .. 'reference:' .. head[Head.reference])
    head[Head.reference] = ''
  end
  if own_key(id, head) then
    local key = edit_key(head[Head.key])
    key[EXPIRES], key[ANSWER] = key[TTL] and now + key[TTL], kept_answer or false
  end
end

-- What a handler has noted goes when its operation ends.
local function drop_notes(id, head)
  if head[Head.saved] then
    call('DEL', P .. 'saved:' .. id)
  end
  head[Head.progress], head[Head.saved] = '', false
end

local function apply(s)
  local id, state, attempt = s[Settlement.id], s[Settlement.state], s[Settlement.attempt]
  local head, due = edit(id), nil
  head[Head.state], head[Head.fence], head[Head.error] = state, s[Settlement.fence] + 1, s[Settlement.error] or ''
  if UNFINISHED[state] then
    due = due_at(s[Settlement.delay], s[Settlement.at])
    if state == 'waiting' then
      park(id, head, s)
    elseif state ~= 'running' then
      due = min(due, expiry_of(head))
    end
    head[Head.due], head[Head.rank] = due, s[Settlement.rank]
    head[Head.failures], head[Head.losses] = s[Settlement.failures], s[Settlement.losses]
  else
    head[Head.ended_at], head[Head.purged] = now, state == 'dead_lettered' and 8 or 0
    local outcome, view = s[Settlement.outcome], s[Settlement.outcome_view]
    if outcome or view then
      local n = #outcomes
      outcomes[n + 1], outcomes[n + 2] = P .. 'outcome:' .. id, pack(outcome, view)
      head[Head.outcome_size] = #(view or outcome)
    end
    release(id, head, s[Settlement.answer])
    if head[Head.progress] then
      drop_notes(id, head)
    end
    if s[Settlement.parent] then
      local arguments = ends[s[Settlement.parent]]
      local n = #arguments
      arguments[n + 1], arguments[n + 2] = '0', entry('', now, id)
    end
  end
  if s[Settlement.cause] then
    record(id, head, s[Settlement.cause], attempt, nil, s[Settlement.cause_data])
  end
  record(id, head, s[Settlement.event], attempt, due, s[Settlement.data])
  local own = s[Settlement.admissions]
  for i = 1, #own do
    admissions[#admissions + 1] = own[i]
  end
end

local function has_record(id, offset, event, attempt, data)
  local packed = call('LINDEX', JOURNAL .. id, offset)
  if not packed then
    return false
  end
  local found = { decode(packed) }
  return found[Entry.event] == (SHORT_NAMES[event] or event)
    and found[Entry.attempt] == attempt and found[Entry.data] == data
end

local function is_repeat(s)
  local id, sequence = s[Settlement.id], s[Settlement.sequence]
  local attempt, cause = s[Settlement.attempt], s[Settlement.cause]
  if cause and not has_record(id, sequence, cause, attempt, s[Settlement.cause_data]) then
    return false
  end
  return has_record(id, cause and sequence + 1 or sequence, s[Settlement.event], attempt, s[Settlement.data])
end

local ids, applied = {}, {}
for i = 1, #settlements do
  ids[i] = settlements[i][Settlement.id]
end
load_heads(ids)
for i = 1, #settlements do
  local settlement, head = settlements[i], heads[ids[i]]
  -- The sequence follows from the fence, unless Redis has lost writes and given a fence out twice.
  if head and head[Head.ended_at] == 0 and head[Head.fence] == settlement[Settlement.fence]
    and head[Head.sequence] == settlement[Settlement.sequence] then
    apply(settlement)
    applied[i] = true
  else
    applied[i] = is_repeat(settlement)
  end
end
for id, arguments in pairs(ends) do
  post(id, arguments)
end
admit(admissions)
call_many('MSET', nil, outcomes)
write_heads()
write_keys()
write_feed()
write_indexes()
return answer(applied)
