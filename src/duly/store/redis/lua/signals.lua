#!lua flags=no-writes
-- needs: call
-- Reads an operation's signals by ID, or by number and without their values. Stops at MOST_BYTES.
local wanted, key = given[1], P .. 'signals:' .. given[2]
local pieces, bytes = {}, 0
for i = 1, #wanted do
  if bytes > MOST_BYTES then
    break
  end
  local packed = call('HGET', key, wanted[i])
  if packed and type(wanted[i]) == 'number' then
    local signal = { decode(call('HGET', key, packed)) }
    signal[StoredSignal.value], signal[StoredSignal.value_view] = nil, nil
    packed = pack(unpack(signal, 1, StoredSignal.at))
  end
  pieces[i] = packed and '\154' .. packed or NOTHING
  bytes = bytes + #pieces[i]
end
return answer_packed(#pieces, pieces)
