#!lua
-- needs: call shelves heads keys audit
-- Places a hold, `hold:ID`, or with no reason releases it. Answers with the time, or nil if there
-- was nothing to do. What is held is off the shelves that purges read.
local id, reason, actor, audit_id = unpack(given, 1, 4)
local head, key, held = head_of(id), P .. 'hold:' .. id, reason ~= nil
if not head or not (held or head[HELD]) then
  return answer(nil)
end
local data = cjson.encode({ reason = reason or decode(call('GET', key))[1] })
audit(audit_id, held and 'hold.placed' or 'hold.released', actor, id, data)
if held then
  call('SET', key, pack({ reason, actor, now }))
  shelve('holds', id)
else
  call('DEL', key)
  unshelve('holds', id)
end
edit(id)[HELD] = held
if own_key(id, head) then
  edit_key(head[KEY])[KEPT] = held
end
write_heads()
write_keys()
write_shelves()
return answer(now)
