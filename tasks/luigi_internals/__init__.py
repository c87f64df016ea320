"""Every use of a private or undocumented Luigi name. Check these before allowing a newer Luigi."""
