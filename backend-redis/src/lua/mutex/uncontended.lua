-- The short way for a batch that meets nobody. Anything else goes on to `verbs.lua`.
--
-- A script's time goes on defining functions and on calling into Redis. So this comes before most
-- definitions, and asks about the whole batch at once.

if verb == 'acquire' then
  local keys = {}
  for i = 1, claims do
    keys[2 * i - 1], keys[2 * i] = KEYS[i], '{' .. KEYS[i] .. '}:queue'
  end
  if redis.pcall('EXISTS', unpack(keys)) == 0 then
    local numbers, clock = {}, read_clock()
    for i = 1, claims do
      local taken, number = pcall(occupy, KEYS[i], ARGV[4 + i], holder, clock)
      -- After a failure, the long way finds what was taken and gives the error to its own entry.
      if not taken then
        break
      elseif redis.pcall('PEXPIRE', KEYS[i], ttl) ~= 1 then
        redis.pcall('HDEL', KEYS[i], ARGV[4 + i])
        break
      end
      -- A request's result is the numbers of its claims, with a space between.
      if plan:sub(i, i) == '+' then
        numbers[#numbers] = numbers[#numbers] .. ' ' .. number
      else
        numbers[#numbers + 1] = number
      end
      if i == claims then
        return numbers
      end
    end
  end
elseif verb == 'release' then
  local keys, channels = {}, {}
  for i = 1, claims do
    local lock = KEYS[i]
    keys[2 * i - 1], keys[2 * i] = '{' .. lock .. '}:queue', 'redisson_lock_queue:{' .. lock .. '}'
    channels[i] = 'redisson_lock__channel:{' .. lock .. '}'
  end
  if redis.pcall('EXISTS', unpack(keys)) == 0 then
    local listeners = redis.pcall('PUBSUB', 'NUMSUB', unpack(channels))
    -- On a Cluster, Redisson listens on shard channels, where the server has them.
    local sharded = in_cluster and redis.pcall('PUBSUB', 'SHARDNUMSUB', unpack(channels)) or {}
    for i = 1, claims do
      local unheard = listeners[2 * i] == 0 and (sharded[2 * i] or 0) == 0
      if not unheard or redis.pcall('HDEL', KEYS[i], ARGV[4 + i]) ~= 1 then
        break
      end
      results[i] = 1
    end
    if #results == claims then
      return results
    end
  end
end
