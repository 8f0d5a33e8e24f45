#!lua flags=no-writes
-- needs: call indexes heads inbox
-- Reads the first entries of some inboxes, and stops at MOST_BYTES. Answers for each with the time,
-- and its entries.
local asked, page_of_ends, page_of_signals, short = unpack(given, 1, 4)
local pieces, bytes = {}, 0

local function ending(id)
  local head, outcome = head_of(id), call('GET', P .. 'outcome:' .. id)
  if not head then
    return pack(nil, false, nil, nil, nil, nil)
  end
  local long = head[Head.outcome_size] > 0 and (not outcome or #outcome > short)
  local problem = head[Head.error]
  return pack(outcome and not long and decode(outcome) or nil, long, head[Head.state],
    problem ~= '' and problem or nil, nil, nil)
end

local function message(to, id)
  local packed = call('HGET', SIGNALS .. to, id)
  local signal = packed and { decode(packed) } or {}
  return pack(signal[StoredSignal.value], false, nil, nil, signal[StoredSignal.owner], signal[StoredSignal.roles])
end

for i = 1, #asked do
  if bytes > MOST_BYTES then
    break
  end
  local to, name = asked[i][1], asked[i][2]
  local from, upto = named(name)
  local entries = call('ZRANGEBYLEX', INBOX .. to, from, upto, 'LIMIT', 0, name == '' and page_of_ends or page_of_signals)
  for j = 1, #entries do
    local at, id = tonumber(sub(entries[j], -53, -38)), sub(entries[j], -36)
    entries[j] = '\153' .. pack(name, at, id) .. (name == '' and ending(id) or message(to, id))
  end
  pieces[i] = '\146' .. pack(now) .. struct.pack('>BI4', 221, #entries) .. concat(entries)
  bytes = bytes + #pieces[i]
end
return answer_packed(#pieces, pieces)
