-- The start of the script: its arguments, the clock, and how a free lock is taken.
--
-- KEYS[i] is the lock of the i-th claim, and ARGV[4 + i] is that claim's field, `client:claim`.
-- Every other key has the lock's key as its hash tag, and so lies in the same Cluster slot.

local call = redis.call
local verb, ttl, holder, plan = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local claims = #ARGV - 4

-- Lua's numbers are doubles. They hold the clock's microseconds exactly until the year 2255, but
-- the default conversion to text keeps only 14 digits.
local function digits(number)
  return string.format('%.0f', number)
end

local clock, clock_digits
local function micros()
  if not clock then
    local time = call('TIME')
    clock = time[1] * 1000000 + time[2]
    clock_digits = digits(clock)
  end
  return clock
end

-- Writes the holder of a free lock and returns its rising number. The caller sets the expiry.
--
-- The number is the clock, or one more than the last number if the clock has not passed that. The
-- counter goes one ttl after the clock has passed it, so a step back of up to ttl is harmless.
local function occupy(lock, field, who)
  local counter = '{' .. lock .. '}:token'
  local number = micros()
  local text = clock_digits
  local last = tonumber(call('SET', counter, text, 'PX', ttl, 'GET'))
  if last and last >= number then
    number = last + 1
    text = digits(number)
    call('SET', counter, text, 'PXAT', digits(math.ceil(number / 1000) + ttl))
  end
  call('HSET', lock, field, text .. ' ' .. who)
  return number
end
