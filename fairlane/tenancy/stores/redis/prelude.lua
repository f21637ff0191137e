-- The start of the store's one script. connection.py appends the parts, which add to `operations`, and the dispatch.
-- Redis runs a script's whole body on each call, so the script ends with the part that defines the operation: a part
-- may use only the parts before it, and those that requests need come first.
--
-- KEYS[1] is the prefix of every key. ARGV is an operation's name, a time for tests (or ""), the format version, the
-- most commits that the caller has seen, and the operation's arguments. Redis does not roll back a script that fails,
-- so each operation reads and decides before it writes.
--
--   state   hash of the number of commits, `lost` if some were lost, the last audit entry's cursor,
--           and what the other parts list

local PREFIX = KEYS[1]
local MINUTE_MS, HOUR_MS, DAY_MS = 60000, $HOUR_MS, $DAY_MS
if redis.call('GET', PREFIX .. 'format') ~= ARGV[3] then
  return redis.error_reply('Redis has lost its data or holds a newer format; restart this server, which then says what to do')
end

local function text(number) return string.format('%.17g', number) end  -- tostring keeps only 14 digits

-- In milliseconds. The clock may jump either way.
local time = redis.call('TIME')
local now = tonumber(ARGV[2]) or time[1] * 1000 + math.floor(time[2] / 1000)

local commits, lost, audit_end = unpack(redis.call('HMGET', PREFIX .. 'state', 'commits', 'lost', 'audit_end'))
commits = tonumber(commits) or 0
if (lost or commits < tonumber(ARGV[4])) and ARGV[1] ~= 'accept_loss' then
  if not lost then redis.call('HSET', PREFIX .. 'state', 'lost', 1) end  -- for the replicas that had seen less
  return redis.error_reply('DATALOSS Redis has fewer commits than it had confirmed')
end

local function count_commit() commits = redis.call('HINCRBY', PREFIX .. 'state', 'commits', 1) end

local function given(value) return value ~= cjson.null and value or nil end

local function read_body(kind, name) return redis.call('HGET', PREFIX .. 'documents:' .. kind, name) end

local operations = {get = read_body}

function operations.probe() return true end

function operations.audit_end() return audit_end end

-- The count jumps past any that a replica can have seen: there is less than one commit in a microsecond.
function operations.accept_loss()
  commits = math.max(commits, tonumber(ARGV[4]), 1000 * now)
  redis.call('HSET', PREFIX .. 'state', 'commits', text(commits))
  redis.call('HDEL', PREFIX .. 'state', 'lost')
end
