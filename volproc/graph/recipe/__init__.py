"""Recipes: all that decides a stage's result, as JSON that is stored with the output.

1. `description.describe` turns parameters, inputs and the user's code into JSON.
2. For a function, `user_code` finds the globals and modules that it uses, and `syntax` digests its
   source without comments or layout.
   `built_state` keeps what the code builds while it runs from counting as a change.
3. `comparison.differences` lists where the stored recipe and the new one differ.

Descriptions are a stored format. A change to any of them makes finished outputs stale.
"""
