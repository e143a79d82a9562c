-- What both scripts need to answer a batch.

-- Runs one entry, and turns its failure into its result, so that it fails no other.
local function attempt(action, first, second)
  local ok, result = pcall(action, first, second)
  if ok then
    return result
  end
  return { err = type(result) == 'table' and result.err or tostring(result) }
end

-- A primary that was demoted still runs a script that only reads, on data that may be old. This is
-- a write that changes nothing, and returns the reply for such a server.
--
-- A server that is out of memory lets a script go on once it has written. So where that would let
-- it take new claims, this comes last.
local function demotion()
  local probe = KEYS[1] and redis.pcall('DEL', '{' .. KEYS[1] .. '}:absent')
  if type(probe) == 'table' and probe.err:find('READONLY', 1, true) then
    return { err = 'READONLY the server has become a replica' }
  end
end

-- Sends the client of `client:claim` a grant, `claim number`, or `claim` to make it look again.
local function tell(field, suffix)
  local client, claim = field:match('^(%x+):(%x+)')
  if client then
    -- A refusal must not fail the release. The waiter's timer makes up for it.
    redis.pcall('PUBLISH', 'fencelock:wake:' .. client, claim .. suffix)
  end
end
