-- A journal is the list `journal:ID`, with the fields of `Entry` in heads.py for each record.
-- All that one script records shares a position, and the hash `feed:POSITION` lists it. Positions
-- follow the clock, so that none is given out twice even by a Redis that has lost its last writes.
local position = max(now, meta[4] + 1)
local recorded, places = 0, {}
local JOURNAL = P .. 'journal:'
local PACKED = memo(function(field)
  return field and pack(field) or NOTHING
end)
-- As in store/feed.py.
local SHORT_NAMES = { ['operation.accepted'] = 'new', ['attempt.started'] = 'run', ['operation.completed'] = 'ok' }

-- The list `damage` has the kind of each key that was found missing, and its operation, until
-- mend.lua passes them on.
local function note_damage(kind, id)
  call('RPUSH', P .. 'damage', pack({ kind, id }))
end

-- A record is found by its sequence, so blanks take the places of those that are gone.
local function pad_journal(id, missing)
  note_damage('journal', id)
  for _ = 1, missing do
    call('LPUSH', JOURNAL .. id, pack('', 0, nil, nil, nil, 0))
  end
end

local function record(id, head, event, attempt, due, data)
  local sequence = head[Head.sequence] + 1
  head[Head.sequence] = sequence
  local entry = PACKED[SHORT_NAMES[event] or event] .. PACKED[now] .. PACKED[attempt or false]
    .. PACKED[due or false] .. PACKED[data or false] .. PACKED[position]
  local length = call('RPUSH', JOURNAL .. id, entry)
  if length < sequence then
    pad_journal(id, sequence - length)
  end
  places[2 * recorded + 1], places[2 * recorded + 2], recorded = id, sequence, recorded + 1
end

local function write_feed()
  if recorded > 0 then
    local name = digits(position)
    call('HSET', P .. 'feed:' .. name, 'places', pack(places), 'left', recorded)
    index_add('feed', name, position)
    commits = commits + 1
    call('HSET', META, 'position', name, 'commits', commits)
  end
end
