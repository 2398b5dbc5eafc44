"""Running code on shapes alone, without a trace of it left on real objects.

`sandbox` joins the parts. `rollback` puts a fake twin in the place of each tensor that the code can reach, and all
objects back afterwards. `fakes` runs operators on the twins, and `guard` catches the real tensors that were missed.
"""
