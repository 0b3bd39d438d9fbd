"""Watches and stops agents from inside a model gateway, which sees only their requests and the model's responses.

A gateway has many workers that share no memory. So all that ties a request to its run travels in the request.
"""
