"""The hooks that let a hold cover its data. userlock imports each when its library is imported."""
