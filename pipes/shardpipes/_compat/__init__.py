"""Everything that exists for another library, which includes all code that looks at the call stack."""
