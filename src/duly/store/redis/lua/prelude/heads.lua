-- An operation's head, `op:ID`, says where it stands. `Head` in heads.py names the same fields.
-- Shelves and counts follow from heads: `edit` takes a head off them, `write_heads` puts it back.
local TYPE, STATE, RANK, DUE, FENCE, SEQUENCE, ATTEMPT, FAILURES, LOSSES = 1, 2, 3, 4, 5, 6, 7, 8, 9
local PARKED, ERROR, ENDED, PURGED, HELD, LANE, REFERENCE, KEY, CHAIN = 10, 11, 12, 13, 14, 15, 16, 17, 18
local BYTES, VALUE_SIZE, OUTCOME_SIZE, OWNER = 19, 20, 21, 24

local heads, edited, edits = {}, {}, {}

-- The hash `type:NAME` counts what waits at each rank, what is parked in a lane and what runs.
-- The set `types` names those hashes.
local counts = memo(function()
  return memo(function()
    return 0
  end)
end)

local function prefixed(start)
  return memo(function(name)
    return start .. name
  end)
end

local STATE_SHELF, TYPE_SHELF, LEASE_SHELF = prefixed('state:'), prefixed('type:'), prefixed('leases:')
local ENDED_SHELF = prefixed('ended:')
local WAITING_SHELF = memo(function(rank)
  return prefixed('waiting:' .. rank .. ':')
end)

-- Reads heads into `heads`, where a missing one is `false`.
local function load_heads(ids)
  local packed = get_many('op:', ids)
  for i = 1, #ids do
    if heads[ids[i]] == nil then
      -- Without the list's three-byte header, the table is made at its size and not grown five times.
      heads[ids[i]] = packed[i] and { decode(sub(packed[i], 4)) }
    end
  end
end

local function head_of(id)
  if heads[id] == nil then
    load_heads({ id })
  end
  return heads[id]
end

local function file(id, head, put, step)
  local name, state, field = head[TYPE], head[STATE], 'parked'
  if state ~= 'completed' then -- most are, so a search for those walks all operations
    put(STATE_SHELF[state], id)
  end
  if head[ENDED] > 0 then
    if not head[HELD] then
      put(ENDED_SHELF[head[PURGED]], id, head[ENDED])
    end
    return
  end
  if state == 'running' then
    field = 'running'
    put(LEASE_SHELF[name], id, head[DUE])
  elseif not head[PARKED] then
    field = head[RANK]
    put(WAITING_SHELF[field][name], id, head[DUE])
  end
  local fields = counts[name]
  fields[field] = fields[field] + step
end

-- The shelves that an operation is on for as long as it exists.
local function list(id, head, put)
  put('all', id)
  put(TYPE_SHELF[head[TYPE]], id)
  if head[CHAIN] ~= '' then
    put('chain:' .. head[CHAIN], id)
  end
end

local function create(id, head)
  heads[id], edited[id], edits[#edits + 1] = head, true, id
  list(id, head, shelve)
end

-- Returns a loaded head, to be changed in place.
local function edit(id)
  local head = heads[id]
  if not edited[id] then
    edited[id], edits[#edits + 1] = true, id
    file(id, head, unshelve, -1)
  end
  return head
end

local function delete(id)
  list(id, edit(id), unshelve)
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
      file(id, head, shelve, 1)
      written[n + 1], written[n + 2], n = start .. id, pack(head), n + 2
    end
  end
  call_many('MSET', nil, written)
  for name, fields in pairs(counts) do
    for field, step in pairs(fields) do
      if step ~= 0 and call('HINCRBY', P .. 'type:' .. name, field, step) == step then
        call('SADD', P .. 'types', name)
      end
    end
  end
  return written
end
