#!lua
-- needs: call shelves heads journal keys admission documents
-- Admits. If a document is given, it does so only together with writing that.
if given[2] and not write_document(given[2]) then
  return answer(nil)
end
local refusals = admit(given[1])
write_heads()
write_keys()
write_feed()
write_shelves()
return answer(refusals)
