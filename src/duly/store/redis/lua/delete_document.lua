#!lua flags=allow-oom
-- needs: call documents
-- Deletes a document, unless its version has moved.
local document = given[1]
return answer(version_stands(document) and call('HDEL', P .. 'documents:' .. document.kind, document.name) == 1)
