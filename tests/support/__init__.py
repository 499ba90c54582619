"""Stand-ins and measuring tools that the tests share."""
