"""What the graphs `conversations` and `preferences` share: the way from a sample to tokens and labels.

`records` and `messages` read a row in any of the usual layouts. `template` writes the messages as text, and
`answers` finds in that text what the model must generate. `encoder` tokenizes it, and `batches` collates.
"""
