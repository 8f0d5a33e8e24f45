#!lua
-- needs: call clear_text indexes heads journal keys admission
-- Admits, and answers with a refusal or `false` for each.
local admissions = given_tuples()
check_rows(admissions, Admission.value)
local refusals = admit(admissions)
write_heads()
write_keys()
write_feed()
write_indexes()
return answer(refusals)
