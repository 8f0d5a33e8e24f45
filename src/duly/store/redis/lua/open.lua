#!lua
-- Makes the store unless it exists. ARGV has its schema version and hash key.
if redis.call('EXISTS', KEYS[1]) == 0 then
  redis.call('HSET', KEYS[1], 'version', ARGV[1], 'hash_key', ARGV[2], 'clock_offset', 0, 'position', 0, 'commits', 0)
end
return redis.call('HMGET', KEYS[1], 'version', 'hash_key')
