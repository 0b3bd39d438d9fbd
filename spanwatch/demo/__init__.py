"""`spanwatch demo`: the real server and the real agent library, around scripted agents."""
