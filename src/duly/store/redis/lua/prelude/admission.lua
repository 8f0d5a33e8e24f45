-- Stores new operations. A value and its view are `value:ID`. The sorted set `lane:NAME` holds a
-- lane's unfinished operations by turn, and `reference:NAME` the ID of the one that has it.
local function due_at(delay, at)
  return at and max(at, now) or now + delay
end

-- A key begins to expire when its operation ends, which one that has lost its head never does.
local function stands(key)
  if key[EXPIRES] then
    return key[EXPIRES] > now
  end
  return not key[TTL] or head_of(key[FIRST])
end

local function refusal(key, reference)
  local taken = key and key_of(key[Key.digest])
  if taken and stands(taken) then
    return { taken[FINGERPRINT] == key[Key.fingerprint] and 'replayed' or 'conflict', taken[FIRST] }
  end
  local holder = reference ~= '' and call('GET', P .. 'reference:' .. reference)
  return holder and head_of(holder) and heads[holder][Head.ended_at] == 0 and { 'duplicate', holder }
end

-- Says whether the operation has to wait. Turns follow the feed's position, and so the clock, so that
-- they can be compared across lanes: no admission takes less than a microsecond.
local turns = 0
local function join_lane(lane, id)
  local last = call('ZRANGE', P .. 'lane:' .. lane, -1, -1, 'WITHSCORES')[2]
  turns = turns + 1
  call('ZADD', P .. 'lane:' .. lane, max((last or 0) + 1, position + turns), id)
  return last ~= nil or sub(lane, 1, 1) == '~'
end

local function first_head(admission, body, parked)
  local key, inline = admission[Admission.key], admission[Admission.inline]
  local due = due_at(admission[Admission.delay], admission[Admission.at])
  local origin_id, options = admission[Admission.origin_id], admission[Admission.options]
  local lifetime = admission[Admission.expires_in]
  local expires = lifetime and now + lifetime or admission[Admission.expires_at]
  local fair_lane, cost = admission[Admission.fair_lane], admission[Admission.cost]
  local long = origin_id or options or expires or fair_lane or cost
  if expires then
    due = max(min(due, expires), now)
  end
  local started = inline and 1 or 0
  return Head{
    type = admission[Admission.type],
    state = inline and 'running' or 'accepted',
    rank = admission[Admission.priority],
    due = due,
    fence = started,
    sequence = 0,
    attempt = started,
    failures = 0,
    losses = 0,
    parked = parked,
    error = '',
    ended_at = 0,
    purged = 0,
    held = false,
    lane = admission[Admission.lane] or '',
    reference = admission[Admission.reference] or '',
    key = key and key[Key.digest] or '',
    correlation_id = admission[Admission.correlation_id] or '',
    bytes = #body,
    value_size = #(admission[Admission.value_view] or admission[Admission.value] or ''),
    outcome_size = 0,
    queue = admission[Admission.queue],
    priority = admission[Admission.priority],
    owner = admission[Admission.owner],
    roles = admission[Admission.roles] or '',
    causation_id = admission[Admission.causation_id] or '',
    inline = inline,
    created_at = now,
    trace = admission[Admission.trace] or '',
    origin_id = long and (origin_id or ''),
    options = long and (options or ''),
    expires = long and (expires and max(expires, 1) or 0),
    ends = long and 0,
    listens = long and '',
    fair_lane = long and (fair_lane or ''),
    cost = long and (cost or 0),
    progress = long and '',
    saved = long and false,
    resolution = nil,
  }
end

local function admit_unless_refused(admission, values)
  local id, key, inline = admission[Admission.id], admission[Admission.key], admission[Admission.inline]
  local lane, reference = admission[Admission.lane] or '', admission[Admission.reference] or ''
  local refused = refusal(key, reference)
  if refused then
    return refused
  end
  if key then
    local expired = key_of(key[Key.digest])
    if expired and expired[KEPT] and head_of(expired[FIRST]) then -- held, so it stays under another name
      local name = 'held:' .. expired[FIRST]
      edit(expired[FIRST])[Head.key] = name
      replace_key(name, expired)
    end
    replace_key(key[Key.digest], { key[Key.fingerprint], id, key[Key.ttl] or false, false, false, false })
  end
  if reference ~= '' then
    call('SET', P .. 'reference:' .. reference, id)
  end
  local body = pack(admission[Admission.value], admission[Admission.value_view])
  local head = first_head(admission, body, lane ~= '' and join_lane(lane, id))
  create(id, head)
  local cause = admission[Admission.origin_id] and head_of(head[Head.causation_id])
  if cause and has_failed(cause) and (cause[Head.resolution] or 'dismissed') == 'dismissed' then
    resolve(edit(head[Head.causation_id]), id)
  end
  -- A step's first record names its workflow, which must be told even if the head is lost.
  local options = head[Head.options]
  local parent = options and string.find(options, '"step":', 1, true) and head[Head.causation_id]
  record(id, head, 'operation.accepted', nil, not inline and head[Head.due] or nil, parent)
  if inline then
    record(id, head, 'attempt.started', 1)
  end
  local n = #values
  values[n + 1], values[n + 2] = P .. 'value:' .. id, body
  return false
end

local function add_to_lists(admissions, new)
  local lists = groups()
  local function add(list, id)
    local arguments = lists[list]
    local count = #arguments
    arguments[count + 1], arguments[count + 2] = '0', id
  end
  local of_owner = memo(lists_of)
  for _, i in ipairs(new) do
    local id = admissions[i][Admission.id]
    for _, list in ipairs(of_owner[admissions[i][Admission.owner]]) do
      add(list, id)
    end
    for term in string.gmatch(admissions[i][Admission.tags] or '', '%S+') do
      add('listed:tag:' .. term, id)
    end
  end
  for list, arguments in pairs(lists) do
    call_many('ZADD', P .. list, arguments)
  end
end

-- Returns a refusal or `false` for each.
local function admit(admissions)
  local ids, refusals, values, listed = {}, {}, {}, {}
  for i = 1, #admissions do
    ids[i] = admissions[i][Admission.id]
  end
  load_heads(ids)
  for i = 1, #admissions do
    local admission, new = admissions[i], not heads[ids[i]]
    refusals[i] = new and admit_unless_refused(admission, values)
    if new and not refusals[i] and (admission[Admission.tags] or admission[Admission.owner] ~= LOCAL_OWNER) then
      listed[#listed + 1] = i
    end
  end
  if listed[1] then
    add_to_lists(admissions, listed)
  end
  call_many('MSET', nil, values)
  return refusals
end
