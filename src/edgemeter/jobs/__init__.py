"""What each public function does, once its arguments are option records."""
