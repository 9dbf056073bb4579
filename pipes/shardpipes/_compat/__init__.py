"""Everything that exists for another library. Only this folder looks at the call stack."""
