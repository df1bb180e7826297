"""What a wrapper reads from, and stores into, Python state that outlives the call.

observer.py sees each instruction of the wrapper, and instructions.py sends the ones that can touch
such state to a rule. The rules note each access in a State, which ends up as a Checklist.
"""
