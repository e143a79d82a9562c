-- The calls that the store makes on a weighted queue. Each returns one result for each entry.
--
-- KEYS[i] is the lock of the i-th entry, and ARGV[4 + i] its claim, `client:claim`. For `acquire` and
-- `downgrade`, ` weight/capacity` follows that, and then any value, after a newline.

local verb, holder, plan = ARGV[1], ARGV[3], ARGV[4]

local function read_terms(i)
  return ARGV[4 + i]:match('^(%S+) (%d+)/(%d+)(.*)$')
end

local function renew(queue, claim)
  if not is_alive(claim) then
    return 0
  end
  amend(queue, claim, { deadline = digits(now + ttl) })
  return 1
end

local verbs = {}

function verbs.acquire(queue, i)
  local id, weight, capacity, value = read_terms(i)
  settle(queue)
  -- A repeated request finds its own claim.
  local claim = find(queue, id)
  if not claim then
    if queue.holds > 0 and queue.capacity ~= tonumber(capacity) then
      return string.format('capacity %.0f', queue.capacity)
    end
    queue.capacity = tonumber(capacity)
    local holds = queue.waits == 0 and has_room(queue, weight)
    if not holds and plan:sub(i, i) == 't' then
      return 'busy'
    end
    claim = {
      id = id,
      state = holds and 'holds' or 'waits',
      number = next_number(queue),
      deadline = digits(now + ttl),
      weight = weight,
      about = holder .. value,
    }
    replace(queue, nil, claim)
  end
  return claim.state == 'holds' and claim.number or 'queued'
end

function verbs.check(queue, i)
  settle(queue)
  local claim = find(queue, ARGV[4 + i])
  if not claim then
    return { 'gone', 0 }
  end
  return claim.state == 'holds' and { 'granted', claim.number } or { 'fencelock', pause(queue) }
end

function verbs.release(queue, i)
  local claim = find(queue, ARGV[4 + i])
  if claim then
    replace(queue, claim, nil)
    settle(queue)
  end
  return is_alive(claim) and 1 or 0
end

function verbs.renew(queue, i)
  return renew(queue, find(queue, ARGV[4 + i]))
end

function verbs.keep(queue, i)
  local claim = find(queue, ARGV[4 + i])
  return renew(queue, claim and claim.state == 'holds' and claim)
end

function verbs.downgrade(queue, i)
  local id, weight = read_terms(i)
  local claim = find(queue, id)
  if is_alive(claim) and tonumber(weight) < tonumber(claim.weight) then
    amend(queue, claim, { weight = weight })
    settle(queue)
  end
  return 0
end

-- Returns the leader's number and in how many milliseconds to look again, or nothing.
function verbs.observe(queue)
  settle(queue)
  local leader = first_claim(queue, 'holds')
  return leader and { leader.number, pause(queue) } or false
end

function verbs.inspect(queue)
  settle(queue)
  local first = first_claim(queue, 'holds')
  if not first then
    return { 'none', 0, 0, '', 0, '' }
  end
  local share = string.format('%.0f/%.0f', queue.taken, queue.capacity)
  return { 'fencelock', queue.waits, first.number, first.about, queue.holds, share }
end

function verbs.force(queue)
  settle(queue)
  local holders = queue.holds
  for _ = 1, holders do
    replace(queue, first_claim(queue, 'holds'), nil)
  end
  settle(queue)
  return holders > 0 and 'fencelock' or 'none'
end

-- The results for a key that holds something else. The verbs that could grant are refused.
local FOR_DATA = {
  release = 0,
  renew = 0,
  keep = 0,
  downgrade = 0,
  inspect = { 'data', 0, 0, '', 0, '' },
  force = 'data',
}

local function run(lock, i)
  local queue = open(lock)
  if not queue then
    return FOR_DATA[verb] or refuse_data(lock)
  end
  local result = verbs[verb](queue, i)
  if queue.changed_hands and lock:find('~election$') then
    redis.pcall('PUBLISH', 'fencelock:leader:' .. lock, '')
  end
  return result
end

-- Every change adds a line, which a full server must allow to all but new claims.
local refusal = verb ~= 'acquire' and demotion()
if refusal then
  return refusal
end
local results = {}
for i = 1, #KEYS do
  results[i] = attempt(run, KEYS[i], i)
end
return verb == 'acquire' and demotion() or results
