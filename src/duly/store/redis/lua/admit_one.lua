#!lua
-- needs: call clear_text indexes journal admission
-- Does what admit.lua would for one plain admission (`_admitting` in store.py), in half the time, since
-- it writes at once and sets up nothing to gather a batch's changes.
local admission = given_tuples()[1]
local id, value = admission[Admission.id], admission[Admission.value]
check_text(value)
local body = pack(value, admission[Admission.value_view])
local head = first_head(admission, body, false)
head[Head.sequence] = 1
if not call('SET', P .. 'op:' .. id, pack(head), 'NX') then
  return answer({ false })
end
local name, rank, due, place = head[Head.type], head[Head.rank], head[Head.due], digits(position)
call('SET', P .. 'value:' .. id, body)
call('RPUSH', P .. 'journal:' .. id, pack('new', now, nil, due, nil, position))
call('HSET', P .. 'feed:' .. place, 'places', pack({ id, 1 }), 'left', '1')
commits = commits + 1
call('HSET', META, 'position', place, 'commits', commits)
if call('HINCRBY', P .. 'type:' .. name, rank, '1') == 1 then
  call('SADD', P .. 'types', name)
end
for _, list in ipairs(lists_of(head[Head.owner])) do
  call('ZADD', P .. list, '0', id)
end

local function put(index, label, score, member)
  call('ZADD', bucket_key(index, label), score, member)
  call('ZADD', labels_key(index), '0', label)
end

local label = sub(id, 1, ID_LABEL)
put('all', label, '0', id)
put('type:' .. name, label, '0', id)
put('state:accepted', label, '0', id)
put('waiting:' .. rank .. ':' .. name, minute_of(due), due, id)
put('feed', minute_of(position), place, place)
if head[Head.correlation_id] ~= '' then
  put('chain:' .. head[Head.correlation_id], label, '0', id)
end
return answer({ false })
