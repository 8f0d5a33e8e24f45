-- Each `RowKind` of store/parts.py: how the names of its keys `start`, and how to `open` a row.
-- That returns its texts, with `false` for a missing one, and a function that writes others.
-- Where one key holds many rows, `list` returns the next cursor, and a few of their names.
local PARTS = {}
local LISTED = 20

local function in_hash(start)
  local function list(name, cursor)
    local page, fields = call('HSCAN', P .. start .. name, cursor, 'COUNT', LISTED), {}
    for i = 1, #page[2], 2 do
      fields[#fields + 1] = page[2][i]
    end
    return page[1], fields
  end
  return { start = start, list = list }
end

local function size_of(texts)
  return texts and #(texts[1] or '') + #(texts[2] or '') or 0
end

local function pair(start, resize)
  local function open(id)
    local packed = call('GET', P .. start .. id)
    if not packed then
      return
    end
    local text, view = decode(packed)
    return { text or false, view or false }, function(new, new_view)
      local body = pack(new, new_view)
      call('SET', P .. start .. id, body)
      if head_of(id) then
        resize(edit(id), #(new_view or new), #body)
      end
    end
  end
  return { start = start, open = open }
end

PARTS.value = pair('value:', function(head, size, bytes)
  head[Head.value_size], head[Head.bytes] = size, bytes
end)

PARTS.outcome = pair('outcome:', function(head, size)
  head[Head.outcome_size] = size
end)

PARTS.signal = in_hash('signals:')
function PARTS.signal.open(to, id)
  local packed = string.find(id, '^%x+%-') and call('HGET', P .. 'signals:' .. to, id)
  if not packed then
    return
  end
  local signal = { decode(packed) }
  return { signal[StoredSignal.value] or false, signal[StoredSignal.value_view] or false }, function(new, new_view)
    signal[StoredSignal.value], signal[StoredSignal.value_view] = new, new_view
    call('HSET', P .. 'signals:' .. to, id, pack(unpack(signal, 1, StoredSignal.at)))
  end
end

-- Found by way of its operation, since a held record changes its name, and a scan could miss it.
PARTS.answer = { start = 'op:' }
function PARTS.answer.open(id)
  local key = head_of(id) and own_key(id, heads[id])
  return key and { key[ANSWER] }, function(new)
    edit_key(heads[id][Head.key])[ANSWER] = new
  end
end

PARTS.saved = { start = 'saved:' }
function PARTS.saved.open(id)
  local packed = call('GET', P .. 'saved:' .. id)
  return packed and { decode(packed) }, function(new)
    call('SET', P .. 'saved:' .. id, pack(new))
  end
end

PARTS.progress = { start = 'op:' }
function PARTS.progress.open(id)
  return head_of(id) and { heads[id][Head.progress] }, function(new)
    edit(id)[Head.progress] = new
  end
end

local function errors(ended)
  local function open(id)
    local head = head_of(id)
    local fits = head and head[Head.error] ~= '' and (head[Head.ended_at] ~= 0) == ended
    return fits and { head[Head.error] }, function(new)
      edit(id)[Head.error] = new
    end
  end
  return { start = 'op:', open = open }
end

PARTS.error, PARTS.latest_error = errors(true), errors(false)

PARTS.record = { start = 'journal:' }
function PARTS.record.list(id, cursor)
  local length, sequences = call('LLEN', P .. 'journal:' .. id), {}
  for sequence = cursor + 1, min(cursor + LISTED, length) do
    sequences[#sequences + 1] = sequence
  end
  return cursor + LISTED < length and digits(cursor + LISTED) or '0', sequences
end

function PARTS.record.open(id, sequence)
  local packed = call('LINDEX', P .. 'journal:' .. id, sequence - 1)
  local entry = packed and { decode(packed) }
  return entry and { entry[Entry.data] }, function(new)
    entry[Entry.data] = new
    call('LSET', P .. 'journal:' .. id, sequence - 1, pack(unpack(entry, 1, Entry.position)))
  end
end

PARTS.schedule = { start = 'schedule_value:' }
function PARTS.schedule.open(id)
  return { call('GET', P .. 'schedule_value:' .. id) }, function(new)
    call('SET', P .. 'schedule_value:' .. id, new)
  end
end

PARTS.document = in_hash('documents:')
function PARTS.document.open(kind, name)
  local packed = call('HGET', P .. 'documents:' .. kind, name)
  local document = packed and decode(packed)
  return document and { document[1] }, function(new)
    call('HSET', P .. 'documents:' .. kind, name, pack({ new, document[2] }))
    call('HSET', P .. 'stamps:' .. kind, name, redis.sha1hex(new))
  end
end
