#!lua flags=allow-oom
-- needs: call indexes heads keys audit purged inbox lists
-- Removes parts of operations that are not held, and whose mask is still what the caller read.
-- Answers with how many it took, its tally as JSON, and whether discarded records are left; or with
-- nil if a workflow `above` them is held.
-- A tombstone is `tombstone:ID`.
--
-- Each record must be read to be taken off the feed, and a script reads only `room` of them. The rest
-- of a journal is renamed out of sight, and waits in the list `discarded` for the next script.
local orders, actor, audit_id, replay_key, room, above = unpack(given, 1, 6)
local PAYLOAD, OUTCOME, JOURNAL, EVERYTHING, DEAD_LETTER = 1, 2, 4, 7, 8
local tally, taken, unfed = {}, {}, {}
local tombstones, deleted, whole = {}, {}, {}
local unlisted, of_owner = groups(), memo(lists_of)
local DISCARDED = P .. 'discarded'

local function has(mask, part)
  return bit.band(mask, part) == part
end

-- Returns whether all of the list is gone.
local function drain(key)
  for _, packed in ipairs(room > 0 and call('LPOP', key, room) or {}) do
    local position = select(Entry.position, decode(packed))
    unfed[position], room = (unfed[position] or 0) + 1, room - 1
  end
  return room > 0 or call('EXISTS', key) == 0
end

local function remove_journal(id)
  local key = P .. 'journal:' .. id
  if not drain(key) then
    local rest = ':' .. audit_id .. ':' .. id
    call('RENAME', key, DISCARDED .. rest)
    call('RPUSH', DISCARDED, rest)
  end
end

local function remove(id, parts, bare_error, bared)
  local head = edit(id)
  if has(parts, DEAD_LETTER) then
    parts = DEAD_LETTER + EVERYTHING
  end
  local gone, options = bit.bor(head[Head.purged], parts), head[Head.options]
  local workflow = options and string.find(options, '"workflow":true', 1, true)
  if has(parts, DEAD_LETTER) or workflow and has(gone, EVERYTHING) then
    replace_key(replay_key .. id, false)
  end
  if workflow and has(parts, PAYLOAD) then
    call('UNLINK', INBOX .. id, SIGNALS .. id)
  end
  local n = #tombstones
  tombstones[n + 1], tombstones[n + 2] = P .. 'tombstone:' .. id, pack({
    head[Head.owner], head[Head.type], gone, now, audit_id,
    head[Head.correlation_id], head[Head.causation_id],
    head[Head.created_at], head[Head.ended_at],
  })
  if has(parts, PAYLOAD) then
    deleted[#deleted + 1] = P .. 'value:' .. id
    head[Head.bytes], head[Head.value_size] = 0, 0
    if bared then
      head[Head.options] = bared.options
      for _, term in ipairs(bared.terms) do
        table.insert(unlisted['listed:tag:' .. term], id)
      end
    end
  end
  if has(parts, OUTCOME) then
    deleted[#deleted + 1] = P .. 'outcome:' .. id
    head[Head.outcome_size] = 0
    if own_key(id, head) then
      edit_key(head[Head.key])[ANSWER] = false
    end
  end
  if has(parts, JOURNAL) then
    remove_journal(id)
    head[Head.error] = bare_error
  end
  head[Head.purged] = gone
  if has(gone, EVERYTHING) then
    for _, list in ipairs(of_owner[head[Head.owner]]) do
      table.insert(unlisted[list], id)
    end
    delete(id)
    whole[#whole + 1] = id
  end
end

load_heads(above)
for _, id in ipairs(above) do
  if heads[id] and heads[id][Head.held] then
    return answer(nil)
  end
end
for _, order in ipairs(orders) do
  local before = #taken
  load_heads(order.ids)
  for _, id in ipairs(order.ids) do
    local head = heads[id]
    if head and head[Head.held] then
      tally.held = (tally.held or 0) + 1
    elseif head and head[Head.ended_at] > 0 and head[Head.purged] == order.mask then
      taken[#taken + 1] = { id, order.parts, order.bare_error, order.bared[id] }
    end
  end
  for _, kind in ipairs(#taken > before and order.kinds or {}) do
    tally[kind] = (tally[kind] or 0) + #taken - before
  end
end
if #taken > 0 then
  audit_purge(audit_id, actor, tally)
end
for _, it in ipairs(taken) do
  remove(it[1], it[2], it[3], it[4])
end
call_many('MSET', nil, tombstones)
call_many('DEL', nil, deleted)
for list, ids in pairs(unlisted) do
  call_many('ZREM', P .. list, ids)
end
add_purged(now, whole)
local rest = call('LINDEX', DISCARDED, 0)
while rest and drain(DISCARDED .. rest) do
  call('LPOP', DISCARDED)
  rest = call('LINDEX', DISCARDED, 0)
end
for position, gone in pairs(unfed) do
  local name = digits(position)
  if call('HINCRBY', P .. 'feed:' .. name, 'left', -gone) <= 0 then
    call('DEL', P .. 'feed:' .. name)
    index_remove('feed', name, position)
  end
end
write_heads()
write_keys()
write_indexes()
return answer({ #taken, cjson.encode(tally), rest ~= false })
