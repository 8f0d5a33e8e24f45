#!lua
-- needs: call clear_text indexes heads inbox
-- Stores signals, and answers with what became of each.
local signals, most = given[1], given[2]
check_rows(signals, StoredSignal.value)

local function send(signal)
  local to, id, name = signal[StoredSignal.operation_id], signal[StoredSignal.id], signal[StoredSignal.name]
  local key, fingerprint = 'key:' .. signal[StoredSignal.key], signal[StoredSignal.fingerprint]
  local first = call('HGET', SIGNALS .. to, key)
  if first then
    return first == fingerprint and 'replayed' or 'conflict'
  end
  if not head_of(to) or heads[to][Head.ended_at] > 0 then
    return 'ended'
  end
  if name ~= '' and not signal[StoredSignal.at] and call('ZLEXCOUNT', INBOX .. to, '[!', '+') >= most then
    return 'full'
  end
  local at, number = signal[StoredSignal.at] or now, call('HINCRBY', SIGNALS .. to, 'count', 1)
  local packed = pack(to, id, name, signal[StoredSignal.key], fingerprint, signal[StoredSignal.owner],
    signal[StoredSignal.roles], signal[StoredSignal.value], signal[StoredSignal.value_view], at)
  call('HSET', SIGNALS .. to, id, packed, key, fingerprint, number, id)
  if name ~= '' then
    call('ZADD', INBOX .. to, 0, entry(name, at, id))
    wake(to)
  end
  return 'stored'
end

local answers = {}
for i = 1, #signals do
  answers[i] = send(signals[i])
end
write_heads()
write_indexes()
return answer(answers)
