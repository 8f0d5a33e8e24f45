#!lua flags=no-writes
-- needs: call shelves
-- Lists the first members of a shelf that is ordered by time, up to a time or else to now.
return answer(earliest(given[1], nil, given[2] or now, given[3]))
