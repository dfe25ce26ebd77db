"""Says which copy of userlock a program gets."""

from talk import say

import userlock

say(userlock.__file__)
