-- An operation's head, `op:ID`, says where it stands. `Head` in heads.py names its fields.
-- Indexes and counts follow from heads: `edit` takes a head out of them, `write_heads` puts it back.
local heads, edited, edits = {}, {}, {}

-- The hash `type:NAME` counts what waits at each rank, what is parked in a lane and what runs.
-- What waits in fair lanes is under `f0` to `f4`. Its field `workflows` counts once more
-- those in the state `waiting`.
-- The set `types` names those hashes.
local counts = memo(function()
  return memo(function()
    return 0
  end)
end)

local attention = {} -- changes to the hash of that name

local function prefixed(start)
  return memo(function(name)
    return start .. name
  end)
end

local STATE_INDEX, TYPE_INDEX, LEASE_INDEX = prefixed('state:'), prefixed('type:'), prefixed('leases:')
local ENDED_INDEX = prefixed('ended:')
local WAITING_INDEX = memo(function(rank)
  return prefixed('waiting:' .. rank .. ':')
end)

-- Reads heads into `heads`, where a missing one is `false`.
local function load_heads(ids)
  local packed = get_many('op:', ids)
  for i = 1, #ids do
    if heads[ids[i]] == nil then
      -- Without the list's three-byte header, the table is made at its size and not grown five times.
      heads[ids[i]] = packed[i] and { select(2, cmsgpack.unpack_limit(packed[i], 255, 3)) }
    end
  end
end

local function head_of(id)
  if heads[id] == nil then
    load_heads({ id })
  end
  return heads[id]
end

local function expiry_of(head)
  local expires = head[Head.expires]
  return expires and expires > 0 and expires or math.huge
end

local function index_by_state(id, head, put, step)
  local name, state, field = head[Head.type], head[Head.state], 'parked'
  if state ~= 'completed' then -- most are, so a search for those walks all operations
    put(STATE_INDEX[state], id)
  end
  if head[Head.ended_at] > 0 then
    if not head[Head.held] then
      put(ENDED_INDEX[head[Head.purged]], id, head[Head.ended_at])
    end
    local kind = state ~= 'completed' and attention_of(head)
    if kind then
      put('attention:' .. kind, id)
      attention[kind] = (attention[kind] or 0) + step
    end
    return
  end
  local fair = head[Head.fair_lane] and head[Head.fair_lane] ~= '' and not head[Head.parked]
  if state == 'running' then
    field = 'running'
    put(LEASE_INDEX[name], id, head[Head.due])
  elseif fair then
    field = FAIR_COUNT[head[Head.rank]]
  elseif not head[Head.parked] then
    field = head[Head.rank]
    put(WAITING_INDEX[field][name], id, head[Head.due])
  end
  if fair then
    index_in_lane(id, head, step)
  end
  local fields = counts[name]
  fields[field] = fields[field] + step
  if state == 'waiting' then
    fields.workflows = fields.workflows + step
  end
end

-- The indexes that an operation is in for as long as it exists.
local function index_for_life(id, head, put)
  put('all', id)
  put(TYPE_INDEX[head[Head.type]], id)
  if head[Head.correlation_id] ~= '' then
    put('chain:' .. head[Head.correlation_id], id)
  end
end

local function create(id, head)
  heads[id], edited[id], edits[#edits + 1] = head, true, id
  index_for_life(id, head, index_add)
end

-- Returns a loaded head, to be changed in place.
local function edit(id)
  local head = heads[id]
  if not edited[id] then
    edited[id], edits[#edits + 1] = true, id
    index_by_state(id, head, index_remove, -1)
  end
  return head
end

local function delete(id)
  index_for_life(id, edit(id), index_remove)
  heads[id] = false
  call('DEL', P .. 'op:' .. id)
end

-- Returns each key and its packed head in turn, in the order of the edits.
local function write_heads()
  local start, written, n = P .. 'op:', {}, 0
  for i = 1, #edits do
    local id = edits[i]
    local head = heads[id]
    if head then
      index_by_state(id, head, index_add, 1)
      written[n + 1], written[n + 2], n = start .. id, pack(head), n + 2
    end
  end
  call_many('MSET', nil, written)
  write_lanes()
  for name, fields in pairs(counts) do
    for field, step in pairs(fields) do
      if step ~= 0 and call('HINCRBY', P .. 'type:' .. name, field, step) == step then
        call('SADD', P .. 'types', name)
      end
    end
  end
  for kind, step in pairs(attention) do
    if step ~= 0 and call('HINCRBY', P .. 'attention', kind, step) == 0 then
      call('HDEL', P .. 'attention', kind)
    end
  end
  return written
end
