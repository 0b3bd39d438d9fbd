"""Finds runs that have stopped making progress. A kill needs proof, or the agent's own habits.

`rules` names what each call shows, `turns` and `agents` put calls in their places, and `streak` decides the action.
"""
