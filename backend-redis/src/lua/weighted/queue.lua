-- The queue of a read-write lock, a semaphore or an election.
--
-- All of it is one key, so it expires, is evicted and moves between Cluster nodes as a whole. That
-- is a sorted set whose scores are all 0, which makes it a list of lines in the order of their text:
--
--   all CAPACITY TAKEN HOLDERS WAITERS LAST       the totals, and the last rising number
--   claim ID STATE NUMBER DEADLINE WEIGHT ABOUT   for each claim; STATE is `holds` or `waits`
--   holds NUMBER ID                               the holders, in order of grant
--   lease DEADLINE ID                             all claims, in order of expiry
--   waits NUMBER ID                               the waiters, in order of arrival

local call = redis.call
local ttl = tonumber(ARGV[2])
local time = call('TIME')
local clock = time[1] * 1000000 + time[2]
local now = math.floor(clock / 1000)

-- Lua's default conversion keeps only 14 digits, and numbers of one width sort as text.
local function digits(number)
  return string.format('%016.0f', number)
end

local function refuse_data(lock)
  error('NOTALOCK the key ' .. lock .. ' holds a ' .. call('TYPE', lock).ok
    .. ' that is not a lock, or is damaged; use another name or namespace', 0)
end

-- Reads the totals of a queue. Returns nothing if the key has any line that they do not count.
local function open(lock)
  local first = redis.pcall('ZRANGE', lock, '0', '0')
  if first.err and first.err:find('WRONGTYPE', 1, true) then
    return nil
  elseif first.err then
    error(first.err, 0)
  end
  local line = first[1]
  local capacity, taken, holds, waits, last =
    (line or 'all 0 0 0 0 0'):match('^all (%d+) (%d+) (%d+) (%d+) (%d+)$')
  if not last or (line and call('ZCOUNT', lock, '-inf', '+inf') ~= 1 + 3 * (holds + waits)) then
    return nil
  end
  return {
    lock = lock,
    line = line,
    capacity = tonumber(capacity),
    taken = tonumber(taken),
    holds = tonumber(holds),
    waits = tonumber(waits),
    last = tonumber(last),
  }
end

-- The first line that starts with `words` and a space. `!` is the character after the space.
local function first_line(queue, words)
  local from, to = '[' .. words .. ' ', '(' .. words .. '!'
  return call('ZRANGE', queue.lock, from, to, 'BYLEX', 'LIMIT', '0', '1')[1]
end

local function find(queue, id)
  local line = queue.holds + queue.waits > 0 and first_line(queue, 'claim ' .. id)
  if not line then
    return nil
  end
  local claim = { id = id }
  claim.state, claim.number, claim.deadline, claim.weight, claim.about =
    line:match('^claim %S+ (%a+) (%d+) (%d+) (%d+) (.*)$')
  if claim.state ~= 'holds' and claim.state ~= 'waits' then
    refuse_data(queue.lock)
  end
  return claim
end

-- The claim that a `holds`, `lease` or `waits` line stands for.
local function claim_at(queue, line)
  return find(queue, line and line:match('^%a+ %d+ (%S+)$') or '') or refuse_data(queue.lock)
end

local function first_claim(queue, state)
  return queue[state] > 0 and claim_at(queue, first_line(queue, state)) or nil
end

local function is_alive(claim)
  return claim and tonumber(claim.deadline) >= now
end

-- Adds a claim to the totals, or with a `sign` of -1 takes it out. Returns its lines.
local function count(queue, claim, sign)
  if not claim then
    return
  end
  local id, state, number, deadline = claim.id, claim.state, claim.number, claim.deadline
  queue[state] = queue[state] + sign
  if state == 'holds' then
    queue.taken = queue.taken + sign * claim.weight
  end
  return table.concat({ 'claim', id, state, number, deadline, claim.weight, claim.about }, ' '),
    state .. ' ' .. number .. ' ' .. id,
    'lease ' .. deadline .. ' ' .. id
end

-- Runs `command` on those of `lines` that are not among `others`.
local function write(command, queue, lines, others)
  local words = {}
  for i, line in ipairs(lines) do
    if line and line ~= others[i] then
      if command == 'ZADD' then
        words[#words + 1] = '0'
      end
      words[#words + 1] = line
    end
  end
  if #words > 0 then
    call(command, queue.lock, unpack(words))
  end
end

-- Every change to the key: a new claim, a changed one, or without `new` a removed one.
local function replace(queue, old, new)
  local holders = queue.holds
  local before = { queue.line or false, count(queue, old, -1) }
  local after = { false, count(queue, new, 1) }
  queue.line = string.format('all %.0f %.0f %d %d %.0f',
    queue.capacity, queue.taken, queue.holds, queue.waits, queue.last)
  after[1] = queue.line
  -- In this order the key is never empty, and a refusal for lack of memory changes nothing.
  write('ZADD', queue, after, before)
  write('ZREM', queue, before, after)
  if new then
    -- The key outlasts every lease, and keeps the last number until the clock is a ttl past it.
    local last = call('ZRANGE', queue.lock, '(lease!', '[lease ', 'BYLEX', 'REV', 'LIMIT', '0', '1')
    local expiry = math.max(last[1]:match('%d+'), math.floor(math.max(queue.last, clock) / 1000) + ttl)
    call('PEXPIREAT', queue.lock, string.format('%.0f', expiry))
  end
  queue.changed_hands = queue.changed_hands or queue.holds ~= holders
end

local function amend(queue, claim, changes)
  replace(queue, claim, setmetatable(changes, { __index = claim }))
end

-- The clock, or one more than the last number if the clock has not passed that.
local function next_number(queue)
  queue.last = math.max(clock, queue.last + 1)
  return digits(queue.last)
end

local function has_room(queue, weight)
  return queue.taken + weight <= queue.capacity
end

-- Drops the dead claims, and grants the waiters at the front for as long as they fit.
local function settle(queue)
  if queue.holds + queue.waits == 0 then
    return
  end
  for _, line in ipairs(call('ZRANGE', queue.lock, '[lease ', '(lease ' .. digits(now), 'BYLEX')) do
    replace(queue, claim_at(queue, line), nil)
  end
  while has_room(queue, 1) do
    local claim = first_claim(queue, 'waits')
    if not (claim and has_room(queue, claim.weight)) then
      return
    end
    -- The grant keeps the waiter's expiry. With a new one, each dead waiter would cost a ttl.
    local number = next_number(queue)
    amend(queue, claim, { state = 'holds', number = number })
    tell(claim.id, ' ' .. number)
  end
end

-- In how many milliseconds to look at a settled queue again. An expiry publishes nothing, but
-- renewals only put expiries off, so nothing happens unannounced before the earliest one.
local function pause(queue)
  return first_line(queue, 'lease'):match('%d+') - now + 1
end
